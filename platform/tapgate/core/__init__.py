"""What the stages share: settings, errors, loads, bad records and reports."""
