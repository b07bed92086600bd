"""The scripts, styles and templates of the review screen and the report."""
