"""What folds. Both front ends ask here, so neither knows a form that the other lacks."""
