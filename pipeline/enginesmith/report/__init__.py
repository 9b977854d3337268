"""What a run hands to people and to other programs."""
