"""Tie cameras to the room and to the clock, and check them daily."""
