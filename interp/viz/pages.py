"""HTML templates. Everything put into one is escaped unless it is marked as markup."""

import jinja2

TEMPLATES = jinja2.Environment(loader=jinja2.PackageLoader("interp.viz"), autoescape=True)
