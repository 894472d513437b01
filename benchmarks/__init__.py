"""Races against other libraries, the asv suite, and the page that reports them."""
