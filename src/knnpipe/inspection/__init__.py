"""Model inspection: the figures' tables, feature importance, partial dependence, learning curves and outliers."""
