from lightning_rl.commands.main import main

main()
