"""What the conformance and speed reports share: their JSON files and their HTML pages."""
