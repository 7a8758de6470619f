"""Files of plain weights, for `dtf.save`, `dtf.load` and `dtf checkpoint export`. Nothing here needs torch."""
