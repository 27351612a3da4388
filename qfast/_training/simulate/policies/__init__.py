"""What each module is to round, and the record of what it did round."""
