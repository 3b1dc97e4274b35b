"""XML files and their XSDs."""
