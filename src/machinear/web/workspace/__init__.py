"""The served directory: its recordings, their side files, its models and its recycle bin."""
