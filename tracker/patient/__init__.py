"""From a planning CT to a case."""
