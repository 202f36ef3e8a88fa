"""scikit-learn estimators on top of `fit`."""
