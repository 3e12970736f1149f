"""The front end of `fuse_head`, which follows a model as it runs."""
