"""`criproxy doctor`: `survey` looks at a node and changes nothing; `checks` judge what it saw."""
