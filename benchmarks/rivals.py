"""CatBoost and NGBoost on a run's own splits, each in its best fair form.

Both get date parts, and stop early on the validation rows. Those rows also choose CatBoost's loss
for regression, and rescale each rival's spread. They need `pip install catboost ngboost`.
"""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import norm
from sklearn.metrics import log_loss

from members.data.preprocessing.columns import Date, Numeric
from members.data.preprocessing.dates import PARTS
from orchestrator.data.rules import USUAL_RULES
from orchestrator.data.tables.splitting import choose_columns, open_table, split_table

MOST_TREES, PATIENCE = 5000, 100


def raw_splits(experiment, data):
    """Return each split's inputs and targets, with categories as text and dates in parts."""
    table = open_table(
        paths := {"source": Path(experiment.data.source)}, experiment.data, USUAL_RULES
    )
    target, names = choose_columns(table)
    parts = split_table(table, target, names, paths, experiment.seed, "test" in data.sizes).parts
    found = {}
    for split, part in parts.items():
        inputs, y = part.inputs(data.preprocessing), part.targets(target, data.likelihood.classes)
        x = {}
        for column in data.preprocessing.columns:
            cells = inputs[column.name]
            if isinstance(column, Date):
                moments = pd.DatetimeIndex(cells)
                x |= {f"{column.name} {one}": PARTS[one](moments) for one in column.parts}
                x |= {f"{column.name} {one}": getattr(moments, one) for one in ("year", "month")}
            else:
                x[column.name] = (cells if isinstance(column, Numeric) else cells.map(str)).array
        found[split] = pd.DataFrame(x), y
    return found


def catboost_fits(splits, is_regression):
    """Yield functions that fit, and return one from inputs to probabilities or (mean, std)."""
    import catboost

    (x, y), held = splits["train"], splits["validation"]
    options = {"iterations": MOST_TREES, "early_stopping_rounds": PATIENCE, "thread_count": 1}
    options |= {"cat_features": list(x.select_dtypes(exclude="number")), "learning_rate": 0.06}
    options |= {"verbose": False, "allow_writing_files": False, "random_seed": 0}

    def classifier():
        return catboost.CatBoostClassifier(**options).fit(x, y, eval_set=held).predict_proba

    def regressor(loss):
        centre, spread = y.mean(), y.std()
        model = catboost.CatBoostRegressor(loss_function=loss, **options)
        model.fit(x, (y - centre) / spread, eval_set=(held[0], (held[1] - centre) / spread))

        def predict(inputs):
            found = model.predict(inputs)
            mean, variance = found.T if found.ndim == 2 else (found, np.ones_like(found))
            return centre + spread * mean, spread * np.sqrt(variance)

        return predict

    if is_regression:
        return [lambda: regressor("RMSEWithUncertainty"), lambda: regressor("RMSE")]
    return [classifier]


def ngboost_fits(splits, is_regression):
    """NGBoost has no categories of its own, so it gets them one-hot."""
    import ngboost
    from sklearn.compose import make_column_selector, make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.preprocessing import OneHotEncoder
    from sklearn.tree import DecisionTreeRegressor

    (x, y), held = splits["train"], splits["validation"]
    one_hot = OneHotEncoder(min_frequency=10, handle_unknown="ignore", sparse_output=False)
    encoder = make_column_transformer(
        (SimpleImputer(add_indicator=True), make_column_selector(dtype_include="number")),
        remainder=one_hot,
    ).fit(x)

    def fit():
        tree = DecisionTreeRegressor(max_depth=4, min_samples_leaf=10, random_state=0)
        kind = ngboost.NGBRegressor if is_regression else ngboost.NGBClassifier
        model = kind(Base=tree, n_estimators=MOST_TREES, learning_rate=0.04, minibatch_frac=0.5)
        model.set_params(verbose=False, random_state=0)
        validation = {"X_val": encoder.transform(held[0]), "Y_val": held[1]}
        model.fit(encoder.transform(x), y, early_stopping_rounds=PATIENCE // 2, **validation)

        def predict(inputs):
            inputs, trees = encoder.transform(inputs), model.best_val_loss_itr + 1
            if not is_regression:
                return model.predict_proba(inputs, max_iter=trees)
            found = model.pred_dist(inputs, max_iter=trees).params
            return found["loc"], found["scale"]

        return predict

    return [fit]


RIVALS = {"catboost": catboost_fits, "ngboost": ngboost_fits}


def gaussian_scores(mean, std, y):
    z = (y - mean) / std
    crps = std * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - 1 / np.sqrt(np.pi))
    nll, covered = -norm.logpdf(y, mean, std), np.abs(z) <= norm.ppf(0.975)
    return {"nll": nll.mean(), "crps": crps.mean(), "coverage": covered.mean()}


def score(rival, splits, is_regression):
    """Return the rival's test scores, and the CPU time of the one fit that is kept."""
    (held_x, held_y), (x, y) = splits["validation"], splits["test"]
    tried = []
    for fit in RIVALS[rival](splits, is_regression):
        start = time.process_time()
        predict = fit()
        held, tested = predict(held_x), predict(x)
        seconds = {"seconds": time.process_time() - start}
        if is_regression:
            factor = np.sqrt(np.mean(((held_y - held[0]) / held[1]) ** 2))
            loss = gaussian_scores(held[0], factor * held[1], held_y)["nll"]
            tried.append((loss, gaussian_scores(tested[0], factor * tested[1], y) | seconds))
        else:
            tried.append((log_loss(held_y, held), {"nll": log_loss(y, tested)} | seconds))
    return min(tried, key=lambda one: one[0])[1]
