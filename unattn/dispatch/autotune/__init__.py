"""Times the backends on a user's calls, and keeps the results in a tuning file."""
