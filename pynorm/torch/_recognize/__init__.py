"""Finds norms in an FX graph, as the core's stages. `convert` and the back end both ask here.

Every node of a match is known by its target, and has an example value: a fake tensor or a number.
This package imports the compiler's symbolic shapes, so it is imported only once there is a graph.
"""
