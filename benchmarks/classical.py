"""Times scikit-learn models beside ONNX Runtime, on one thread: `python benchmarks/classical.py`."""

import statistics
import time

import numpy as np
import onnxruntime
import skl2onnx
from sklearn.datasets import load_digits
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

import fusewright as fw

ESTIMATORS = {
    "random forest, 100 trees": RandomForestClassifier(random_state=0),
    "boosting, 300 trees of depth 6": GradientBoostingRegressor(
        n_estimators=300, max_depth=6, max_features=8, random_state=0
    ),
    "extra trees, 300 of full depth": ExtraTreesRegressor(300, max_features=1, random_state=0),
    "logistic regression": LogisticRegression(max_iter=500),
    "SVC": SVC(),
}


def microseconds(run, batches):
    times = []
    for batch in batches:
        start = time.perf_counter()
        run({"X": batch})
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def main():
    digits, classes = load_digits(return_X_y=True)
    random = np.random.default_rng(0)
    x, *unseen = (np.float32(digits + random.normal(size=digits.shape)) / 8 for _ in range(4))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    for name, estimator in ESTIMATORS.items():
        estimator.fit(x, classes)
        settings = {"zipmap": False} if hasattr(estimator, "classes_") else None
        source = skl2onnx.to_onnx(estimator, x[:1], options=settings).SerializeToString()
        start = time.perf_counter()
        model = fw.compile(source, threads=1, cache=False)
        cells = [name, f"{time.perf_counter() - start:.1f} s"]
        session = onnxruntime.InferenceSession(source, options)
        for batches in unseen[0][:500, None], [batch[:1000] for batch in unseen]:
            ours = microseconds(model.run, batches)
            theirs = microseconds(lambda feed, session=session: session.run(None, feed), batches)
            cells.append(f"{ours:,.1f} µs, {theirs / ours:.1f}x")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
