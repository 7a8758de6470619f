"""The programs that `dtf benchmark` launches."""
