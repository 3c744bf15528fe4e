"""Problem + Device -> Plan: the rewrites and the backend for each pass."""
