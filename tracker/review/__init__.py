"""After the fraction: the 4D-CT that was breathed, the dose, and a report."""
