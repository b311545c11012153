"""The search for the best deployment: from what has been measured to what to measure next. It is pure."""
