"""Each target is a module with `build(graph, options) -> Model`."""
