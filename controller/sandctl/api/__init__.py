"""What programs and the command line use: an instance, opened from its policy."""
