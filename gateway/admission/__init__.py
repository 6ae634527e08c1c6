"""Who may go on, and in what order."""
