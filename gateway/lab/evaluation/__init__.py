"""Pricing each lever: what it saves and what it changes, on a set of cases."""
