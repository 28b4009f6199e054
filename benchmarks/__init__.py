"""Every quality and speed figure in the docs. Each module has ``run(data, scratch)`` and prints Markdown."""
