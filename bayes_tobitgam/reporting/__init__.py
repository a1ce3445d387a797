"""The summary, the plots and the HTML report."""
