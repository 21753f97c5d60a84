"""From the body mask to deformation, targets and the warped CT."""
