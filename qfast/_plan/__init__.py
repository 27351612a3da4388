"""From a format, its options and the dtypes to the constants that a kernel takes."""
