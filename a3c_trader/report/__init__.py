"""What runs leave behind: models, log folders, plots and screen output."""
