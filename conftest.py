# The plugin, and with it the fixtures of cl33/audit/fixtures.py: bundle, subject, rows, expected.
pytest_plugins = ["cl33.audit.plugin"]
