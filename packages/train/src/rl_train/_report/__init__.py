"""The HTML report: `runs` reads, `advice` warns, `charts` draws and `page` lays out."""
