"""What users stored with a released unattn. The files in data/ were written by that release, and never change."""
