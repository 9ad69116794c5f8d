"""The page that shows runs: served live by `stoker view`, or saved by `stoker report`."""
