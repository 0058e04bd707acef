seed_everything: 0

data:
  class_path: forecast-table
  path: null        # A CSV or Parquet file.
  horizon: null     # The steps to forecast.
  id: null          # These three are unique_id, ds and y, or the only columns of their types.
  time: null
  target: null
  season: null      # By default it follows from the dates.
  static: []        # Columns with one value for each series,
  past: []          # those known up to the present,
  future: []        # and those known ahead, in rows after the last target.

model:
  class_path: forecast
  network:
    class_path: forecast-lstm
    horizon: ${data.horizon}
    season: ${data.season}
    covariates: ${data.covariates}
    flexibility: ${data.flexibility}

# Unless max_steps or max_epochs is given, the run's length follows from the table's size.
trainer:
  gradient_clip_val: 1.0
