"""Commands and progress: the only code that prints."""
