"""Views to click on, in a notebook."""
