"""Reading tables: columns, dates, weights, censoring, laboratory text and units."""
