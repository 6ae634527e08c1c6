"""The report as HTML: one file to mail, or the views of the dashboard."""
