"""What the server tells its operator: metrics, the log, and the reports of end users."""
