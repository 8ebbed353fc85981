"""The sections that ask about the files in the tray: the tray itself, Chat and Compare."""
