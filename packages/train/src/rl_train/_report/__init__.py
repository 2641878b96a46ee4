"""The report: `runs` reads, `groups` sorts, `advice` warns, `charts` draws, `page` lays out."""
