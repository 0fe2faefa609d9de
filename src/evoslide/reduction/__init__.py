"""Methods that fit an affine map from an embedding to a low-dimensional code.

`selection.select_features` is the selection paper's Algorithm 2, and `evolved_matrix.evolve_projection` is OKEN's
projection. `selector` and `projection` wrap them as scikit-learn estimators. `presets` has their defaults.
"""
