"""The scenarios, one file each. A file is found by its `scenario` variable."""
