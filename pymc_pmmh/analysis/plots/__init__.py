"""Pictures of a fit, on any backend of `arviz_plots`."""
