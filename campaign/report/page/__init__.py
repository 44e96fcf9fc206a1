"""The HTML report. Only `render` needs the report extra."""
