from browsers import browser, chromium, review

__all__ = ["browser", "chromium", "review"]
