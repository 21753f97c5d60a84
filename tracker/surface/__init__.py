"""From camera clouds to the skin's motion and a body mask."""
