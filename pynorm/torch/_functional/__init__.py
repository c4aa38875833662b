"""The functions. Each makes a Norm of its arguments, and hands the call to `_routes.run`."""
