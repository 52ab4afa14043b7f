"""HTML pages and plots about runs. A page is a single file, and works offline."""
