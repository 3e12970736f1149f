"""Every private name of torch that flashloss needs. Nothing here imports the rest of flashloss."""
