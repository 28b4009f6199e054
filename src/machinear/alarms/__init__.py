"""The rules that turn rows into alarms."""
